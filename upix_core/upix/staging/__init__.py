"""Running a model function along one path, and recording what it does."""

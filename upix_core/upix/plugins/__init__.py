"""The six kinds of plugin: what each must do, and how it is registered and found."""

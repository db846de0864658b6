"""What UPIX knows of JAX's primitives, apart from any graph of them."""

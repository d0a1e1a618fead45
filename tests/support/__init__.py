"""What the tests share: a binding of the C API, a problem builder, an FP64 oracle and the checker."""

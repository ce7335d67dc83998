"""Programs as Triton kernels. Their sums are atomic, so their rounding varies from call to call."""

"""The ways to run a formula: on torch tensors, or as a program that is compiled to C or Triton."""

"""What the Triton kernels share. Triton itself loads only when a kernel is first needed."""

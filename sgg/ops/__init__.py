"""Operations on tensors: the native kernels, and a reference version of each."""

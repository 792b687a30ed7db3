"""`python -m benchmarks.gpu`: checks every GPU kernel, then times them. It needs no Ray and no download."""

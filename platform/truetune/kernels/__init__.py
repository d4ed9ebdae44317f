"""The operations that training spends its time in, each in up to three versions: plain torch, C for CPUs, and CUDA.

`table.py` lists them, and `torch_ops.py` defines what each computes. In shapes, T is a micro-batch's tokens, S its
supervised tokens, B the rows that are being sampled, H the query heads, K the key heads, G the query heads for each key
head, D a head's width and V the vocabulary.
"""

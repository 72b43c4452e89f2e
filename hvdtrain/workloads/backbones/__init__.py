"""Convolutional networks that several workloads build on. Each takes RGB from 0 to 255, of any size."""

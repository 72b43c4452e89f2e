"""A convolutional classifier for MNIST and data sets in its format."""

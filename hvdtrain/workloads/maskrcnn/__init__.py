"""Mask R-CNN (He et al. 2017). A box is (left, top, right, bottom), and pixel i covers i to i + 1."""

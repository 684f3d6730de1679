"""The side of training that holds the weights. Every rank runs it."""

"""From a laptop to Kaggle and back: the code bundle, the kernel, and Kaggle's API."""

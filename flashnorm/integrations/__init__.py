"""`flashnorm.patch` for transformers. Nothing here imports it: a model brings its own classes."""

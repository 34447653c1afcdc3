"""`patch`, the compiler backend, and `explain` for both. They load transformers and Dynamo only when used."""

"""The built-in jobs on images. The pool imports only `jobs`, `decoding` and `framing`, and so not
torch."""

"""The default task, a help desk: model-written phrases, the data made from them, and a tokenizer. No download."""

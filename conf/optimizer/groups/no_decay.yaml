# For transformers and most other deep networks: no weight decay on biases and norms.
no_decay: {kinds: [bias, norm], weight_decay: 0.0}

"""Images: sources, decoding, packs, the plan, loaders, and the kernels that make views."""

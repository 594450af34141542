"""What runs on each device: the model runner, its input buffers, and the sampler."""

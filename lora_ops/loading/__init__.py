"""From a name to a model on a device: the hardware, the weights, the adapter and the engine."""

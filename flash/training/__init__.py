"""What both backends share: the step loop, the losses and the weight update."""

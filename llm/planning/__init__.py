"""What a training job needs in memory and time, and the best way to lay it out."""

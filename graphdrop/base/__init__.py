"""What every layer uses: errors, files, signals, memory and the mask generator."""

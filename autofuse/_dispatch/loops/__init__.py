"""What every compiled time loop needs: chunks, Ctrl-C, and slices with gaps."""

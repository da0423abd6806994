"""What every layer uses: errors, files, settings, devices, collectives and progress."""

"""The GPU runtime. Importing anything under here needs the `gpu` extra."""

"""What each kind of work does with a feed: run, map, try and sync."""

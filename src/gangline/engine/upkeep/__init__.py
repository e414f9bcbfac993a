"""Work that is no waiting job's turn: holding room, ending runs, moving pods."""

"""Turns the rows of a user's file, whatever their layout, into requests and accepted answers."""

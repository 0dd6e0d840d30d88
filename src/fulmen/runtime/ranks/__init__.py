"""Keeping the processes of a job in agreement, and ending the job when they cannot be."""

"""The database of what each job did, and the reports over it."""

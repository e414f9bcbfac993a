"""The jobs that wait: their order, their admission, and what makes each worth another try."""

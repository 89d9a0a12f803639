"""HTTP/2 on jh2, for both sides. A stream is read and written as any other link is."""

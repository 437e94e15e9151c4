package gcs

// Endpoint lets a test see the default endpoint without sending a request to it.
func (c *Client) Endpoint() string { return c.endpoint.String() }

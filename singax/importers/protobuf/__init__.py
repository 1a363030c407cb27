"""Reading protobuf files without protoc, and keeping the line of each field of a text file.

`text_format` parses the syntax to entries. A `schema.Schema` turns those into a typed
`message.Message`, which tracks the fields that were read, and `fields` copies fields into a job.
"""

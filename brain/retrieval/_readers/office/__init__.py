"""Reading Word, PowerPoint, Excel, OpenDocument, RTF and EPUB files, with anydoc.

The library passes over some things, such as comments, exponents and where a slide begins. The
module of each format writes those into a copy of the file as plain text, before it is converted.
"""

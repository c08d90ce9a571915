"""Workbooks as other programs write them."""

import zipfile

import openpyxl


def save(path, rows, replace=(), merge=(), formats=()):
    """`replace` holds pairs of texts to swap in the XML."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cells in merge:
        workbook.active.merge_cells(cells)
    for cell, number_format in formats:
        workbook.active[cell].number_format = number_format
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for old, new in replace:
        assert any(old in part for part in parts.values()), old
        parts = {name: part.replace(old, new) for name, part in parts.items()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return path

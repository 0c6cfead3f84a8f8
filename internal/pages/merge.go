package pages

import (
	"os"
	"slices"
	"sort"
)

// Merge returns the same bytes in at most limit extents, since each extent
// costs a mapping in every child. The longest extents and holes stay as they
// are. What lies between them is copied, to the same position, into the file
// that scratch makes for that many bytes, which becomes the last layer. Extents and holes of under
// short pages are joined in any case. If nothing is, scratch is not called.
func (im Image) Merge(limit int, short int64, scratch func(bytes int64) (*os.File, error)) (Image, error) {
	plan := im.plan(short)
	if len(plan.Extents) > limit {
		plan = im.plan(int64(sort.Search(int(im.Pages)+1, func(keep int) bool {
			return len(im.plan(int64(keep)).Extents) <= limit
		})))
	}
	if len(plan.Extents) == len(im.Extents) {
		return im, nil
	}
	return im.realize(plan, scratch)
}

// Flatten returns the same bytes as one extent that fills the file that
// scratch makes.
func (im Image) Flatten(scratch func(bytes int64) (*os.File, error)) (Image, error) {
	flat, err := im.realize(Map{im.Pages, []Extent{{0, im.Pages, len(im.Layers), 0}}}, scratch)
	if err != nil {
		return Image{}, err
	}
	return Image{Map{im.Pages, []Extent{{0, im.Pages, 0, 0}}}, flat.Layers[len(im.Layers):]}, nil
}

// plan joins neighbouring extents that are shorter than keep, unless a hole of
// that length lies between them.
func (im Image) plan(keep int64) Map {
	m := Map{Pages: im.Pages}
	open := false // the last extent of m may take more
	for _, e := range im.Extents {
		if last := len(m.Extents) - 1; open && e.Count < keep && e.Start-m.Extents[last].End() < keep {
			start := m.Extents[last].Start
			m.Extents[last] = Extent{start, e.End() - start, len(im.Layers), start}
			continue
		}
		m.Extents, open = append(m.Extents, e), e.Count < keep
	}
	return m
}

func (im Image) realize(plan Map, scratch func(bytes int64) (*os.File, error)) (Image, error) {
	var copied []Range
	var bytes int64
	for _, e := range im.Extents {
		if plan.from(e.Start)[0].Layer == len(im.Layers) {
			copied = AddRange(copied, Range{e.Start, e.Count})
			bytes += e.Count * Size
		}
	}
	f, err := scratch(bytes)
	if err != nil {
		return Image{}, err
	}
	if err = f.Truncate(im.Bytes()); err == nil {
		err = Each(im, copied, func(start int64, data []byte) error {
			off := start * Size
			return Runs(data, func(run []byte, zero bool) (err error) {
				if !zero {
					_, err = f.WriteAt(run, off)
				}
				off += int64(len(run))
				return err
			})
		})
	}
	if err != nil {
		f.Close()
		return Image{}, err
	}
	return Image{plan, append(slices.Clone(im.Layers), f)}, nil
}

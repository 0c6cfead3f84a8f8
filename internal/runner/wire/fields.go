package wire

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// A Message is a *Request or a *Reply. Its body is a series of "name=value",
// each ended by a NUL. Fields that are zero are left out, a list repeats its
// name, and unknown names are skipped. JSON would cost each child 100 KiB.
type Message interface {
	// visit passes a pointer to each field.
	visit(field func(name string, value any))
}

func (r *Request) visit(field func(string, any)) {
	field("op", (*string)(&r.Op))
	field("version", &r.Version)
	field("engine", &r.Engine)
	field("vcpus", &r.VCPUs)
	field("memory_bytes", &r.MemoryBytes)
	field("disk_layers", &r.DiskLayers)
	field("kernel_args", &r.KernelArgs)
	field("tsc_khz", &r.TSCkHz)
	field("outlive", &r.Outlive)
	field("has_device", &r.HasDevice)
	field("own_netns", &r.OwnNetns)
	field("has_scratch", &r.HasScratch)
	field("durable_disk", &r.DurableDisk)
	field("disk_reserve", &r.DiskReserve)
	field("oom_score_adj", &r.OOMScoreAdj)
	field("name", &r.Name)
	field("since", &r.Since)
}

func (r *Reply) visit(field func(string, any)) {
	field("error", &r.Error)
	field("no_space", &r.NoSpace)
	field("notice", &r.Notice)
	field("held", &r.Held)
	field("version", &r.Version)
	field("capability", &r.Capabilities)
	field("pid", &r.PID)
	field("layer", &r.Layers)
	field("netns", &r.Netns)
	field("block", &r.Blocks)
}

func encode(body []byte, m Message) []byte {
	m.visit(func(name string, value any) {
		add := func(text, zero string) {
			if text != zero {
				body = append(append(append(append(body, name...), '='), strings.ReplaceAll(text, "\x00", " ")...), 0)
			}
		}
		switch v := value.(type) {
		case *string:
			add(*v, "")
		case *int:
			add(strconv.Itoa(*v), "0")
		case *bool:
			add(strconv.FormatBool(*v), "false")
		case *[]int:
			for _, n := range *v {
				add(strconv.Itoa(n), "")
			}
		case *[]Op:
			for _, op := range *v {
				add(string(op), "")
			}
		case *[]string:
			for _, text := range *v {
				add(text, "")
			}
		}
	})
	return body
}

func decode(body string, m Message) (err error) {
	for body != "" {
		entry, rest, ended := strings.Cut(body, "\x00")
		given, text, named := strings.Cut(entry, "=")
		if body = rest; !ended || !named {
			return errors.New("a message is malformed")
		}
		m.visit(func(name string, value any) {
			if name != given {
				return
			}
			switch v := value.(type) {
			case *string:
				*v = text
			case *int:
				*v, err = strconv.Atoi(text)
			case *bool:
				*v, err = strconv.ParseBool(text)
			case *[]int:
				var n int
				n, err = strconv.Atoi(text)
				*v = append(*v, n)
			case *[]Op:
				*v = append(*v, Op(text))
			case *[]string:
				*v = append(*v, text)
			}
		})
		if err != nil {
			return fmt.Errorf("the field %s: %w", given, err)
		}
	}
	return nil
}

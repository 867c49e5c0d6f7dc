// Package atomicfile replaces private files, so that a crash leaves either the old content or the new.
package atomicfile

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
)

// Stream replaces the file at path with what write produces, unless that fails. The file has mode 0600.
func Stream(path string, write func(io.Writer) error) error {
	file, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*.new")
	if err != nil {
		return err
	}
	if err = errors.Join(write(file), file.Sync(), file.Close()); err == nil {
		err = os.Rename(file.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(file.Name()))
	}
	return nil
}

// Write is Stream for data.
func Write(path string, data []byte) error {
	return Stream(path, func(file io.Writer) error {
		_, err := file.Write(data)
		return err
	})
}

// WriteJSON is Stream for the JSON of value.
func WriteJSON[T any](path string, value T) error {
	return Stream(path, func(file io.Writer) error { return json.NewEncoder(file).Encode(value) })
}

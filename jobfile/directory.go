package jobfile

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// The limits of a directory of job files.
const (
	maxDirectoryFiles = 10_000
	maxDirectoryBytes = 64 << 20
)

// fileVersion is the text of a job file.
type fileVersion struct {
	path, text string
	// readErrors is set instead of text if the file cannot be read.
	readErrors Diagnostics
	// isRetained marks a last valid version that replaces a file with errors. It must stay valid whatever the other
	// files contain, so its references to them are not checked.
	isRetained bool
}

func (v fileVersion) getBaseName() string { return filepath.Base(v.path) }

// isHidden also matches the "..data" entries of a Kubernetes volume, and the lock files of editors.
func isHidden(name string) bool { return strings.HasPrefix(name, ".") }

func isJobFileName(name string) bool {
	extension := strings.ToLower(filepath.Ext(name))
	return !isHidden(name) && (extension == ".yaml" || extension == ".yml")
}

// listDirectory returns the paths of the job files and of the subdirectories in directory, sorted. It follows links.
func listDirectory(directory string) (files, subdirectories []string, err error) {
	entries, err := os.ReadDir(directory)
	for _, entry := range entries {
		path, isDirectory := filepath.Join(directory, entry.Name()), entry.IsDir()
		if entry.Type()&fs.ModeSymlink != 0 {
			info, err := os.Stat(path)
			isDirectory = err == nil && info.IsDir()
		}
		if isDirectory && !isHidden(entry.Name()) {
			subdirectories = append(subdirectories, path)
		} else if isJobFileName(entry.Name()) {
			files = append(files, path)
		}
	}
	return files, subdirectories, err
}

// readDirectory returns the job files in directory, and the subdirectories whose YAML files it skipped. It repeats
// until two reads agree, because a read during a deploy could miss a job that moves between two files.
func readDirectory(directory string) (versions []fileVersion, skipped []string, err error) {
	const maxReads = 10
	for range maxReads {
		paths, subdirectories, err := listDirectory(directory)
		if err != nil {
			return nil, nil, err
		}
		previous := versions
		if versions, err = readVersions(directory, paths); err != nil {
			return nil, nil, err
		}
		if slices.EqualFunc(previous, versions, func(a, b fileVersion) bool { return a.path == b.path && a.text == b.text }) {
			return versions, slices.DeleteFunc(subdirectories, func(path string) bool {
				files, _, _ := listDirectory(path) // the result is only for a note
				return len(files) == 0
			}), nil
		}
	}
	return nil, nil, fmt.Errorf("the files in %s changed during each of %d reads; load them again once the deploy has ended", directory, maxReads)
}

func readVersions(directory string, paths []string) ([]fileVersion, error) {
	if len(paths) == 0 { // such as a volume that is not mounted, which must not remove every job
		return nil, fmt.Errorf(`%s has no .yaml or .yml file, and subdirectories are not read; to run no jobs, add a file with "jobs: []"`, directory)
	}
	if len(paths) > maxDirectoryFiles {
		return nil, fmt.Errorf("%s has %d job files, and the limit is %d", directory, len(paths), maxDirectoryFiles)
	}
	versions, totalBytes := make([]fileVersion, len(paths)), 0
	for i, path := range paths {
		text, err := readRegularFile(path)
		if totalBytes += len(text); totalBytes > maxDirectoryBytes {
			return nil, fmt.Errorf("the job files in %s are larger than the limit of %d MiB", directory, maxDirectoryBytes>>20)
		}
		versions[i] = fileVersion{path: path, text: text}
		if err != nil && !errors.As(err, &versions[i].readErrors) {
			versions[i].readErrors = Diagnostics{{path, 1, "the file cannot be read: " + err.Error()}}
		}
	}
	return versions, nil
}

// readRegularFile refuses other file types, because opening a named pipe blocks.
func readRegularFile(path string) (string, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return "", errors.New("it is not a regular file")
	}
	return readFileText(path)
}

func readFileText(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	return readText(path, f)
}

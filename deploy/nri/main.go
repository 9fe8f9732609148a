// gpuquota-nri is the node plugin. It copies gpuquota to the node, and has the container runtime add it to
// the containers of annotated pods, through the Node Resource Interface (NRI).
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/containerd/nri/pkg/api"
	"github.com/containerd/nri/pkg/stub"
)

const (
	// In the plugin's image.
	program = "/usr/local/bin/gpuquota"
	library = "/usr/local/lib/gpuquota/libgpuquota.so"

	// On the node, and mounted here at the same path.
	runDir  = "/run/gpuquota"
	nodeDir = runDir + "/node"
)

// install renames a copy into place, so running containers keep the file that they have mapped.
func install(source, dir string) error {
	contents, err := os.ReadFile(source)
	if err != nil {
		return err
	}
	target := filepath.Join(dir, filepath.Base(source))
	if err := os.WriteFile(target+".new", contents, 0o755); err != nil {
		return err
	}
	return os.Rename(target+".new", target)
}

// lock waits for a file's lock, which lasts until the file is closed.
func lock(path string) (*os.File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	if err := syscall.Flock(int(file.Fd()), syscall.LOCK_EX); err != nil {
		file.Close()
		return nil, fmt.Errorf("cannot lock %s: %w", path, err)
	}
	return file, nil
}

func prepareNode(installDir string) error {
	for _, source := range []string{program, library} {
		if err := install(source, installDir); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(nodeDir, 0o755); err != nil {
		return err
	}
	return os.Chmod(nodeDir, os.ModeSticky|0o777)
}

// serve reconnects by itself when the runtime restarts, which is quicker than a restart by the kubelet.
func serve(p *plugin) error {
	const pause, attempts = 100 * time.Millisecond, 300
	for failures := 0; ; time.Sleep(pause) {
		connection, err := stub.New(p, stub.WithPluginName("gpuquota"), stub.WithPluginIdx("90"),
			stub.WithOnClose(func() {}))
		if err != nil {
			return err
		}
		// Start never returns if the runtime goes away in the middle of it.
		watchdog := time.AfterFunc(time.Minute, func() { log.Fatal("the container runtime does not answer") })
		err = connection.Start(context.Background())
		watchdog.Stop()
		if err == nil {
			connection.Wait()
			log.Print("the container runtime closed the connection")
			failures = 0
		} else if failures++; failures == attempts {
			return err
		}
	}
}

func run(installDir, policyText string) error {
	policies, err := parsePolicies(policyText)
	if err != nil {
		return err
	}
	if _, err := os.Stat(api.DefaultSocketPath); err != nil {
		return fmt.Errorf("NRI is not enabled in this node's container runtime: %w", err)
	}
	// In an upgrade, the new pod waits here until the old one ends. Two plugins' mounts would conflict.
	held, err := lock(runDir + "/plugin.lock")
	if err != nil {
		return err
	}
	defer held.Close()
	if err := prepareNode(installDir); err != nil {
		return err
	}
	return serve(&plugin{installDir, policies})
}

func main() {
	installDir := flag.String("install-dir", "/var/lib/gpuquota", "the node's directory for the command and the library")
	policies := flag.String("namespaces", "{}", "each namespace's default and max, as JSON")
	flag.Parse()
	log.Fatal(run(*installDir, *policies))
}

package main

import (
	"context"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/nri/pkg/api"
)

// In a limited container. The first two are those of src/cli/oci/oci.h, and the last is the chart's.
const (
	containerLibrary = "/.gpuquota/lib/libgpuquota.so"
	containerProgram = "/.gpuquota/bin/gpuquota"
	containerNodeDir = "/.gpuquota/node"
	containerGuard   = "/.gpuquota/guard"
)

const hookSeconds = 60

type plugin struct {
	installDir string
	policies   policies
}

func (p *plugin) onNode(file string) string {
	return filepath.Join(p.installDir, filepath.Base(file))
}

func hasMount(container *api.Container, path string) bool {
	return slices.ContainsFunc(container.GetMounts(), func(m *api.Mount) bool { return m.Destination == path })
}

func bind(source, destination, access string) *api.Mount {
	return &api.Mount{Source: source, Destination: destination, Type: "bind",
		Options: []string{"bind", access, "nosuid", "nodev"}}
}

func (p *plugin) hook(name string, flags ...string) []*api.Hook {
	return []*api.Hook{{Path: p.onNode(program), Timeout: api.Int(hookSeconds),
		Args: append([]string{"gpuquota", "cdi", "--id=" + name}, flags...)}}
}

func (p *plugin) CreateContainer(_ context.Context, pod *api.PodSandbox, container *api.Container) (
	*api.ContainerAdjustment, []*api.ContainerUpdate, error) {
	adjustment := &api.ContainerAdjustment{}
	// The chart's guard is a mount beneath a file, which fails unless that file is replaced with a directory.
	// Removing the mounts would be simpler, but containerd 1.7 ignores removals.
	if hasMount(container, containerGuard) {
		adjustment.AddMount(&api.Mount{Source: "tmpfs", Destination: containerGuard, Type: "tmpfs",
			Options: []string{"nosuid", "nodev", "noexec", "mode=755", "size=4k"}})
	}
	policy, annotations, isLimited := p.policies.find(pod)
	if !isLimited {
		return adjustment, nil, nil
	}
	config, err := policy.config(annotations)
	if err != nil {
		return nil, nil, err
	}
	adjustment.AddMount(bind(p.onNode(library), containerLibrary, "ro"))
	adjustment.AddMount(bind(p.onNode(program), containerProgram, "ro"))
	adjustment.AddMount(bind(nodeDir, containerNodeDir, "rw"))
	// The exporter finds the pod by this name, and a restarted container its ledger.
	name := pod.GetUid() + "_" + container.GetName()
	adjustment.AddHooks(&api.Hooks{
		CreateRuntime: p.hook(name, "--on-create="+config+"GPUQUOTA_NODE_DIR="+containerNodeDir),
		Poststop:      p.hook(name, "--on-stop", "--node-dir="+nodeDir),
	})
	return adjustment, nil, nil
}

// removeEnded deletes the quotas of some pods' stopped containers. Running ones stay, since the runtime also
// removes the old sandbox of a pod that has a new one. src/cli/oci/hook.c writes the marker and takes the lock.
func removeEnded(isGone func(uid string) bool) {
	held, err := lock(runDir + "/containers.lock")
	if err != nil {
		log.Print(err)
		return
	}
	defer held.Close()
	markers, _ := filepath.Glob(runDir + "/containers/*_*/ended")
	for _, marker := range markers {
		dir := filepath.Dir(marker)
		if uid, _, _ := strings.Cut(filepath.Base(dir), "_"); isGone(uid) {
			if err := os.RemoveAll(dir); err != nil {
				log.Print(err)
			}
		}
	}
}

func (p *plugin) RemovePodSandbox(_ context.Context, pod *api.PodSandbox) error {
	removeEnded(func(uid string) bool { return uid == pod.GetUid() })
	return nil
}

// Synchronize catches up on what happened while no plugin ran. It ends no container.
func (p *plugin) Synchronize(_ context.Context, pods []*api.PodSandbox, containers []*api.Container) (
	[]*api.ContainerUpdate, error) {
	byID, uids := map[string]*api.PodSandbox{}, map[string]bool{}
	for _, pod := range pods {
		byID[pod.GetId()], uids[pod.GetUid()] = pod, true
	}
	removeEnded(func(uid string) bool { return !uids[uid] })
	for _, container := range containers {
		pod := byID[container.GetPodSandboxId()]
		if _, _, isLimited := p.policies.find(pod); isLimited && !hasMount(container, containerLibrary) &&
			container.GetState() == api.ContainerState_CONTAINER_RUNNING {
			log.Printf("warning: container %s of pod %s/%s has no limit until it restarts",
				container.GetName(), pod.GetNamespace(), pod.GetName())
		}
	}
	log.Print("connected to the container runtime")
	return nil, nil
}

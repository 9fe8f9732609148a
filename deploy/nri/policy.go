package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"sort"
	"strings"

	"github.com/containerd/nri/pkg/api"
)

const annotationPrefix = "gpuquota.local/"

// A policy is what the operator sets for a namespace. The keys are the annotations' names.
type policy struct {
	Default, Max map[string]any
}

// By namespace. The entry "*" is for annotated pods in all others.
type policies map[string]policy

func parsePolicies(text string) (policies, error) {
	var all policies
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(&all); err != nil {
		return nil, fmt.Errorf("--namespaces: %w", err)
	}
	for namespace, each := range all {
		if _, err := each.config(nil); err != nil {
			return nil, fmt.Errorf("namespace %s: %w", namespace, err)
		}
	}
	return all, nil
}

// find returns the pod's policy and annotations, and whether the pod is to be limited.
func (all policies) find(pod *api.PodSandbox) (policy, map[string]any, bool) {
	annotations := map[string]any{}
	for key, value := range pod.GetAnnotations() {
		if name, isOurs := strings.CutPrefix(key, annotationPrefix); isOurs {
			annotations[name] = value
		}
	}
	if own, isListed := all[pod.GetNamespace()]; isListed {
		return own, annotations, true
	}
	return all["*"], annotations, len(annotations) > 0
}

// config returns a container's config file. The command writes it, since it has the parsers.
func (p policy) config(annotations map[string]any) (string, error) {
	var flags []string
	for flag, values := range map[string]map[string]any{"annotation": annotations, "default": p.Default, "max": p.Max} {
		for name, value := range values {
			flags = append(flags, fmt.Sprintf("--%s=%s=%v", flag, name, value))
		}
	}
	sort.Strings(flags)
	text, err := exec.Command(program, append([]string{"pod"}, flags...)...).Output()
	var refusal *exec.ExitError
	if errors.As(err, &refusal) {
		return "", errors.New(strings.TrimSpace(string(refusal.Stderr)))
	} else if err != nil {
		return "", fmt.Errorf("cannot check the %s annotations: %w", annotationPrefix, err)
	}
	return string(text), nil
}

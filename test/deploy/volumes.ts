import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { run } from './shell';

/** The test cluster has no provisioner. Its nodes share `dir`, so these volumes can follow a pod, as a cloud's disks do. */
export async function createVolumes(storageClass: string, count: number, dir: string) {
  const items = Array.from({ length: count }, (_, index) => {
    const path = join(dir, `${storageClass}-${index}`);
    mkdirSync(path, { recursive: true });
    const anyNode = { matchExpressions: [{ key: 'kubernetes.io/hostname', operator: 'Exists' }] };
    return {
      apiVersion: 'v1',
      kind: 'PersistentVolume',
      metadata: { name: `${storageClass}-${index}`, labels: { class: storageClass } },
      spec: {
        storageClassName: storageClass,
        capacity: { storage: '100Gi' },
        accessModes: ['ReadWriteOnce'],
        // Unlike a hostPath, it is given to the pod's fsGroup.
        local: { path },
        nodeAffinity: { required: { nodeSelectorTerms: [anyNode] } },
      },
    };
  });
  await run(['kubectl', 'apply', '-f', '-'], JSON.stringify({ apiVersion: 'v1', kind: 'List', items }));
}

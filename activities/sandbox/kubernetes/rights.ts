import { InputError } from '../../../core/errors';
import type { Cluster } from './cluster';

interface Rights {
  group?: string;
  resource: string;
  subresource?: string;
  verbs: string[];
}

const FOR_PODS: Rights[] = [
  { resource: 'pods', verbs: ['get', 'list', 'watch', 'create', 'delete'] },
  // A WebSocket needs the first, and from Kubernetes 1.35 both.
  { resource: 'pods', subresource: 'exec', verbs: ['get', 'create'] },
  { resource: 'pods', subresource: 'log', verbs: ['get'] },
];
const FOR_BUILDS: Rights = {
  group: 'coordination.k8s.io',
  resource: 'leases',
  verbs: ['get', 'create', 'update', 'delete'],
};

/** Throws an InputError that names each right which this account lacks. */
export async function assertRights(cluster: Cluster, builds: boolean): Promise<void> {
  const { namespace } = cluster;
  const lacking = async ({ verbs, ...what }: Rights): Promise<string[]> => {
    const denied: string[] = [];
    for (const verb of verbs) {
      const body = { spec: { resourceAttributes: { ...what, namespace, verb } } };
      const { status } = await cluster.call(cluster.client.AuthorizationV1Api, (api) =>
        api.createSelfSubjectAccessReview({ body }),
      );
      if (!status?.allowed) denied.push(verb);
    }
    const name = [what.resource, what.subresource ?? []].flat().join('/');
    return denied.length > 0 ? [`${name} (${denied.join(', ')})`] : [];
  };
  const missing = (await Promise.all([...FOR_PODS, ...(builds ? [FOR_BUILDS] : [])].map(lacking))).flat();
  if (missing.length > 0)
    throw new InputError(
      `This account lacks rights in the namespace "${namespace}": ${missing.join('; ')}. Grant them in a Role, or choose another --kube-namespace.`,
    );
}

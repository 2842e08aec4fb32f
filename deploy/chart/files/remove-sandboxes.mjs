// Deletes the pods in NAMESPACE that match SELECTOR, as the service account of the pod that it runs in.
import { CoreV1Api, KubeConfig } from '@kubernetes/client-node';

const config = new KubeConfig();
config.loadFromCluster();
await config.makeApiClient(CoreV1Api).deleteCollectionNamespacedPod({
  namespace: process.env.NAMESPACE,
  labelSelector: process.env.SELECTOR,
});

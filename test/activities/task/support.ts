import Docker from 'dockerode';
import { stringify } from 'yaml';
import { BASE_IMAGE } from '../../support/docker';

export const composeFile = (file: object) => ({ 'environment/docker-compose.yaml': stringify(file) });

/** A service on the base image. */
export const sidecar = (script = 'sleep 600', more = {}) => ({
  image: BASE_IMAGE,
  command: ['bash', '-c', script],
  ...more,
});

/** The names of the containers, networks and volumes with a label. */
export async function labelled(label: string) {
  const [docker, filters] = [new Docker(), { label: [label] }];
  return [
    ...(await docker.listContainers({ all: true, filters })).map(({ Names }) => Names[0]),
    ...(await docker.listNetworks({ filters })).map(({ Name }) => Name),
    ...((await docker.listVolumes({ filters })).Volumes ?? []).map(({ Name }) => Name),
  ];
}

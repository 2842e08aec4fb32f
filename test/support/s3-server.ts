/** A real S3 server on loopback: SeaweedFS, which conda-forge has as `seaweedfs`. */
import { CreateBucketCommand, PutObjectCommand, S3Client } from '@aws-sdk/client-s3';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { freePort } from '../../temporal/dev-server';
import { eventually } from './processes';
import { tempDir, writeFiles } from './tasks';

export async function startS3(bucket: string, dir = tempDir()) {
  const credentials = { accessKeyId: 'tester', secretAccessKey: 'test-secret' };
  const identity = {
    name: 'tester',
    credentials: [{ accessKey: 'tester', secretKey: 'test-secret' }],
    actions: ['Admin'],
  };
  writeFiles(dir, { 's3.json': JSON.stringify({ identities: [identity] }) });
  const ports = {};
  for (const part of ['master', 'volume', 'filer', 's3'])
    for (const flag of [`${part}.port`, `${part}.port.grpc`]) ports[flag] = await freePort();
  const args = [
    ...[
      'server',
      '-s3',
      `-s3.config=${join(dir, 's3.json')}`,
      `-dir=${dir}`,
      '-ip=127.0.0.1',
      '-ip.bind=127.0.0.1',
    ],
    ...[
      '-master.volumeSizeLimitMB=64',
      '-volume.max=64',
      '-volume.minFreeSpace=0',
      '-s3.port.iceberg=0',
      '-master.telemetry=false',
    ],
    ...Object.entries(ports).map(([flag, port]) => `-${flag}=${port}`),
  ];
  const server = spawn('weed', args, { cwd: dir, stdio: 'ignore' });
  await once(server, 'spawn');
  const close = () => server.kill('SIGKILL');

  const endpoint = `http://127.0.0.1:${ports['s3.port']}`;
  const client = new S3Client({
    endpoint,
    credentials,
    region: 'us-east-1',
    forcePathStyle: true,
    maxAttempts: 1,
  });
  const works = (command) =>
    client.send(command).then(
      () => true,
      (error) => error.name.startsWith('BucketAlready'),
    );
  await eventually(
    'the S3 server',
    async () =>
      (await works(new CreateBucketCommand({ Bucket: bucket }))) &&
      works(new PutObjectCommand({ Bucket: bucket, Key: 'ready', Body: 'x' })),
  )
    .catch((error) => (close(), Promise.reject(error)))
    .finally(() => client.destroy());
  return {
    env: {
      AWS_ENDPOINT_URL: endpoint,
      AWS_ACCESS_KEY_ID: credentials.accessKeyId,
      AWS_SECRET_ACCESS_KEY: credentials.secretAccessKey,
    },
    close,
  };
}

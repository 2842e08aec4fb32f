import {
  DeleteObjectCommand,
  GetObjectCommand,
  HeadBucketCommand,
  NoSuchKey,
  paginateListObjectsV2,
  PutObjectCommand,
  S3Client,
  type _Object,
} from '@aws-sdk/client-s3';
import { InputError, messageOf } from '../../core/errors';
import { variable } from '../variable';
import type { Store } from './store';

// The SDK's notice about Node 20 would break up the JSON log.
process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';

/** `s3://bucket/prefix`, with credentials, region and endpoint from AWS's usual variables. */
export class S3Store implements Store {
  private readonly Bucket: string;
  private readonly prefix: string;
  private readonly client = new S3Client({
    region: variable('AWS_REGION') ?? variable('AWS_DEFAULT_REGION') ?? 'us-east-1',
    // Servers other than AWS's seldom have a host name for each bucket, or the SDK's newer checksums.
    forcePathStyle: (variable('AWS_ENDPOINT_URL_S3') ?? variable('AWS_ENDPOINT_URL')) !== undefined,
    requestChecksumCalculation: 'WHEN_REQUIRED',
    responseChecksumValidation: 'WHEN_REQUIRED',
    requestHandler: { connectionTimeout: 5000, socketTimeout: 30_000 },
  });

  constructor(readonly location: string) {
    const [bucket = '', ...folders] = location.slice('s3://'.length).split('/');
    this.Bucket = bucket;
    this.prefix = folders
      .filter(Boolean)
      .map((folder) => `${folder}/`)
      .join('');
  }

  async check(): Promise<void> {
    try {
      await this.client.send(new HeadBucketCommand({ Bucket: this.Bucket }));
    } catch (error) {
      const status = (error as { $metadata?: { httpStatusCode?: number } }).$metadata?.httpStatusCode;
      throw new InputError(
        `Cannot use the store ${this.location} (${status === undefined ? messageOf(error) : `HTTP ${status}`}). ` +
          'Check that the bucket exists, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL.',
      );
    }
  }

  async put(id: string, file: string, data: string | Uint8Array): Promise<void> {
    await this.client.send(
      new PutObjectCommand({ Bucket: this.Bucket, Key: `${this.prefix}${id}/${file}`, Body: data }),
    );
  }

  async get(id: string, file: string): Promise<Buffer | null> {
    try {
      const { Body } = await this.client.send(
        new GetObjectCommand({ Bucket: this.Bucket, Key: `${this.prefix}${id}/${file}` }),
      );
      return Buffer.from((await Body?.transformToByteArray()) ?? []);
    } catch (error) {
      if (error instanceof NoSuchKey) return null;
      throw error;
    }
  }

  async list(file: string): Promise<{ id: string; writtenAt: number }[]> {
    const found = [];
    for await (const { Key = '', LastModified } of this.objects(this.prefix)) {
      const [id = '', ...path] = Key.slice(this.prefix.length).split('/');
      if (path.join('/') === file) found.push({ id, writtenAt: LastModified?.getTime() ?? 0 });
    }
    return found.sort((a, b) => b.writtenAt - a.writtenAt);
  }

  async remove(id: string): Promise<void> {
    for await (const { Key } of this.objects(`${this.prefix}${id}/`))
      await this.client.send(new DeleteObjectCommand({ Bucket: this.Bucket, Key }));
  }

  private async *objects(Prefix: string): AsyncGenerator<_Object> {
    for await (const page of paginateListObjectsV2({ client: this.client }, { Bucket: this.Bucket, Prefix }))
      yield* page.Contents ?? [];
  }
}

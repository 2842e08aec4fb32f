import {
  DeleteObjectCommand,
  GetObjectCommand,
  HeadBucketCommand,
  HeadObjectCommand,
  NoSuchKey,
  NotFound,
  paginateListObjectsV2,
  PutObjectCommand,
  S3Client,
  type _Object,
  type GetObjectCommandOutput,
} from '@aws-sdk/client-s3';
import { createReadStream } from 'node:fs';
import { Readable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { InputError, messageOf } from '../core/errors';
import { variable } from '../system/variable';
import type { Store } from './store';

// The SDK warns that its later releases drop Node 20. The package bundles one that has it, and the notice would break up the JSON log.
process.env.AWS_SDK_JS_NODE_VERSION_SUPPORT_WARNING_DISABLED ??= 'true';

const statusOf = (error: unknown): number | undefined =>
  (error as { $metadata?: { httpStatusCode?: number } }).$metadata?.httpStatusCode;

/** For `.catch`. A missing bucket is an outage, not a missing file. */
function nullIfAbsent(error: unknown): null {
  if (error instanceof NoSuchKey || error instanceof NotFound) return null;
  throw error;
}

const bytesOf = async (object: GetObjectCommandOutput | null): Promise<Buffer | null> =>
  object && Buffer.from((await object.Body?.transformToByteArray()) ?? []);

/** The object was changed, is being changed, or was removed, since it was read. */
const LOST_RACE = [412, 409, 404];
const NOT_IMPLEMENTED = 501;
const UPDATE_TRIES = 100;
/** A download holds its connection for as long as its reader takes. With the SDK's limit, fifty slow ones would stop all else. */
const AGENT = { maxSockets: Infinity };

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
    requestHandler: { connectionTimeout: 5000, socketTimeout: 30_000, httpAgent: AGENT, httpsAgent: AGENT },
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
      const status = statusOf(error);
      throw new InputError(
        `Cannot use the store ${this.location} (${status === undefined ? messageOf(error) : `HTTP ${status}`}). ` +
          'Check that the bucket exists, and AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL.',
      );
    }
  }

  async put(id: string, file: string, data: string | Uint8Array): Promise<void> {
    // The SDK takes an empty text for a stream, and warns.
    const Body = typeof data === 'string' ? Buffer.from(data) : data;
    await this.client.send(new PutObjectCommand({ ...this.at(id, file), Body }));
  }

  async get(id: string, file: string): Promise<Buffer | null> {
    return bytesOf(await this.object(id, file));
  }

  async has(id: string, file: string): Promise<boolean> {
    return (await this.client.send(new HeadObjectCommand(this.at(id, file))).catch(nullIfAbsent)) !== null;
  }

  async update(id: string, file: string, edit: (current: Buffer | null) => string | null): Promise<boolean> {
    for (let tries = 1; ; tries++) {
      const current = await this.object(id, file);
      const Body = edit(await bytesOf(current));
      if (Body === null) return false;
      const unchanged = current ? { IfMatch: current.ETag } : { IfNoneMatch: '*' };
      try {
        await this.client.send(new PutObjectCommand({ ...this.at(id, file), Body, ...unchanged }));
        return true;
      } catch (error) {
        // A server without conditional writes still serves a deployment with one gateway.
        if (statusOf(error) === NOT_IMPLEMENTED) return this.put(id, file, Body).then(() => true);
        if (!LOST_RACE.includes(statusOf(error) ?? 0) || tries === UPDATE_TRIES) throw error;
        await sleep(10 * tries * Math.random());
      }
    }
  }

  async upload(id: string, file: string, path: string): Promise<void> {
    await this.client.send(new PutObjectCommand({ ...this.at(id, file), Body: createReadStream(path) }));
  }

  async download(id: string, file: string): Promise<Readable | null> {
    const body = (await this.object(id, file))?.Body;
    return body instanceof Readable ? body : null;
  }

  async list(file: string): Promise<{ id: string; writtenAt: number }[]> {
    const found = [];
    for await (const { Key = '', LastModified } of this.objects(this.prefix)) {
      const [id = '', ...path] = Key.slice(this.prefix.length).split('/');
      if (path.join('/') === file) found.push({ id, writtenAt: LastModified?.getTime() ?? 0 });
    }
    return found.sort((a, b) => b.writtenAt - a.writtenAt);
  }

  async ids(): Promise<string[]> {
    const ids = [];
    const query = { Bucket: this.Bucket, Prefix: this.prefix, Delimiter: '/' };
    for await (const page of paginateListObjectsV2({ client: this.client }, query))
      for (const { Prefix = '' } of page.CommonPrefixes ?? []) ids.push(Prefix.slice(this.prefix.length, -1));
    return ids;
  }

  async files(id: string): Promise<{ file: string; bytes: number; writtenAt: number }[]> {
    const found = [];
    const folder = `${this.prefix}${id}/`;
    for await (const { Key = '', Size = 0, LastModified } of this.objects(folder))
      found.push({ file: Key.slice(folder.length), bytes: Size, writtenAt: LastModified?.getTime() ?? 0 });
    return found;
  }

  async remove(id: string, file?: string): Promise<void> {
    const files = file === undefined ? (await this.files(id)).map((found) => found.file) : [file];
    // A server that has real folders, as SeaweedFS does, goes on listing an empty one.
    const folders = files.flatMap((name) =>
      [...name.matchAll(/\//g)].map(({ index }) => name.slice(0, index + 1)),
    );
    const emptied = file === undefined ? [...new Set(['', ...folders])].sort().reverse() : [];
    for (const name of [...files, ...emptied])
      await this.client.send(new DeleteObjectCommand(this.at(id, name)));
  }

  private at(id: string, file: string): { Bucket: string; Key: string } {
    return { Bucket: this.Bucket, Key: `${this.prefix}${id}/${file}` };
  }

  private object(id: string, file: string): Promise<GetObjectCommandOutput | null> {
    return this.client.send(new GetObjectCommand(this.at(id, file))).catch(nullIfAbsent);
  }

  private async *objects(Prefix: string): AsyncGenerator<_Object> {
    for await (const page of paginateListObjectsV2({ client: this.client }, { Bucket: this.Bucket, Prefix }))
      yield* page.Contents ?? [];
  }
}

/** Takes what describes the recording machine out of an exported history. Replay looks at none of it. */
import { homedir, hostname, tmpdir } from 'node:os';
import { join } from 'node:path';

const PLACES = [join(__dirname, '..', '..', '..'), tmpdir(), homedir()].filter((place) => place !== '/');

function scrubValue(key: string, value: unknown) {
  if (typeof value !== 'string') return value;
  if (key === 'stackTrace') return '';
  if (/identity$/i.test(key)) return 'recorder';
  const withoutPaths = PLACES.reduce((text, place) => text.replaceAll(`${place}/`, '/path/'), value);
  return withoutPaths.replaceAll(`@${hostname()}`, '@host');
}

const isJsonPayload = (value) => value?.metadata?.encoding === btoa('json/plain') && value.data;
const decode = ({ data }) => Buffer.from(data, 'base64').toString();

export function scrub(exported: string) {
  const history = JSON.parse(exported, (key, value) => {
    if (!isJsonPayload(value)) return scrubValue(key, value);
    const scrubbed = JSON.stringify(JSON.parse(decode(value), scrubValue));
    return { ...value, data: Buffer.from(scrubbed).toString('base64') };
  });
  return `${JSON.stringify(history, null, 2)}\n`;
}

/** A history's text with its payloads decoded. */
export const readable = (exported: string) =>
  JSON.stringify(JSON.parse(exported, (_key, value) => (isJsonPayload(value) ? decode(value) : value)));

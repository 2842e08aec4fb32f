/** Docker is the authority: the same Dockerfile must give the same sandbox on every back end. */
import { expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { BASE_IMAGE } from '../../support/base-image';
import { tempDir, writeFiles } from '../../support/tasks';
import { awaitFile, describeEachSandbox, needsUsers, outputOf, unique } from './harness';

const DOCKERFILE = String.raw`# A comment.
ARG BASE=${BASE_IMAGE}
ARG OUTER=outer
FROM $BASE AS only
ARG OUTER
ARG INNER="in ner" UNSET
ENV ONE=1 TWO="$OUTER/#{INNER}" \
    # Between continued lines.
    THREE='$ONE'\ x FOUR="#{UNSET:-fall back}"#{OUTER:+!}
env OLD style "quoted" \$5
ENV PATH=/opt/tools:$PATH
WORKDIR /srv
WORKDIR app
COPY tree .
COPY *.txt texts/
COPY ["with space", "renamed"]
COPY one.txt ../up/file
ADD packed.tar unpacked
RUN echo "$INNER" >from-arg && rm /etc/debian_version && rm -r /usr/share/doc && mkdir /usr/share/doc
RUN ["bash", "-c", "echo $0 >from-json", "$ONE"]
SHELL ["/bin/bash", "-c"]
RUN [[ -n $BASH ]] && echo {a,b} >from-shell
EXPOSE 80
ENTRYPOINT ["bash", "-c", "echo started >/tmp/entry; exec \"$@\"", "-"]
CMD ["false"]
`.replaceAll('#{', '${');

const INSPECT = `${awaitFile('/tmp/entry')}; pwd
  printf '%s|' "$ONE" "$TWO" "$THREE" "$FOUR" "$OLD" "\${INNER-none}" "\${PATH%%:*}"; echo
  find . ../up ! -type d -printf '%p %m %U\\n' | LC_ALL=C sort
  cat from-*; ls -A /usr/share/doc /etc/debian_version 2>/dev/null`;

const BUILT = `/srv/app
1|outer/in ner|$ONE x|fall back!|style quoted $5|none|/opt/tools|
../up/file 644 0
./.hidden 644 0
./deep/run.sh 755 0
./from-arg 644 0
./from-json 644 0
./from-shell 644 0
./renamed 644 0
./texts/one.txt 644 0
./texts/two.txt 644 0
./unpacked/inside 644 0
in ner
$ONE
a b
/usr/share/doc:
`;

describeEachSandbox(
  'a Dockerfile',
  (host, kind) => {
    const build = (dockerfile, files = {}) =>
      host.create(
        host.spec({ 'task.toml': '', 'environment/Dockerfile': `${dockerfile}\n# ${unique()}\n`, ...files }),
      );

    test('gives the files, variables, folder and entry point that Docker gives', async () => {
      const packed = execFileSync('tar', [
        '--owner=0',
        '-cC',
        writeFiles(tempDir(), { inside: '' }),
        'inside',
      ]);
      const context = {
        ...{ 'tree/.hidden': '', 'tree/deep/run.sh': '', 'one.txt': '', 'two.txt': '', 'with space': '' },
        ...{ 'ignored.txt': '', '.dockerignore': 'ignored.txt', 'packed.tar': packed },
      };
      const files = Object.entries(context).map(([name, content]) => [join('environment', name), content]);
      const sandbox = await build(DOCKERFILE.replaceAll('\n', '\r\n'), Object.fromEntries(files));
      expect(await outputOf(sandbox, INSPECT)).toBe(BUILT);
    });

    needsUsers(kind).test('may copy from an image, and name owners and a user', async () => {
      const sandbox = await build(
        `FROM ${BASE_IMAGE}
        COPY --from=${BASE_IMAGE} /etc/passwd /copied
        COPY --chown=nobody:nogroup tree /home/own
        USER nobody
        WORKDIR /home/own
        RUN touch made`,
        { 'environment/tree/deep/file': '' },
      );
      const script = 'id -un; cmp /etc/passwd /copied; find . -user nobody | sort';
      expect(await outputOf(sandbox, script)).toBe('nobody\n.\n./deep\n./deep/file\n./made\n');
    });

    test.each([
      ['RUN echo "the $((6 * 7))nd cause"; exit 9', /Dockerfile[^]* 9[^]*the 42nd cause/],
      ['COPY absent.txt /', /Dockerfile.*absent\.txt/],
      ['RUN rm /bin/bash', /needs bash/],
    ])("that has %j is the task's fault, and the cause is named", async (step, message) => {
      await expect(build(`FROM ${BASE_IMAGE}\n${step}`)).rejects.toMatchObject({
        kind: 'task',
        message: expect.stringMatching(message),
      });
    });
  },
  ['docker', 'bubblewrap', 'apptainer', 'kubernetes'],
);

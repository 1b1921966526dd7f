"""One pull request of a real git repository, served on loopback under GitHub's documented rules."""

import json
import re
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

TOKEN = "scripted-token"
AUTHOR, REVIEWER = "pr-author", "review-bot"
URL = "https://github.com/acme/shop/pull/7"
BODY_LIMIT = 65_536


def assert_matches_github_schema(payload, resource="Reviews"):
    """githubkit generates these models from GitHub's OpenAPI description. They ignore unknown keys."""
    from githubkit_schemas.latest import models

    parsed = getattr(models, f"ReposOwnerRepoPullsPullNumber{resource}PostBody").model_validate(
        payload, strict=True
    )
    assert parsed.model_dump(exclude_unset=True) == payload


@dataclass
class Response:
    status: int
    body: object = None
    headers: dict = field(default_factory=dict)


def make_error_response(status, message, **headers):
    return Response(status, {"message": message}, {k.replace("_", "-"): str(v) for k, v in headers.items()})


def make_primary_rate_limit(seconds=0):
    reset = int(time.time()) + seconds
    return make_error_response(
        403, "API rate limit exceeded", x_ratelimit_remaining=0, x_ratelimit_reset=reset
    )


def make_secondary_rate_limit(seconds=0):
    return make_error_response(429, "You have exceeded a secondary rate limit", retry_after=seconds)


DROP_RESPONSE = "process the request, then drop the connection"


class GitHubServer:
    """`acme/shop#7`, from `main` to `feature`. `inject_responses` simulates failures."""

    def __init__(self, repo, prefix=""):
        self.repo, self.prefix = repo, prefix
        self.author, self.state, self.title, self.body = AUTHOR, "open", "Add checkout", "Takes payments."
        self.base, self.head = (repo.git("rev-parse", name).strip() for name in ("main", "feature"))
        self.max_files, self.max_lines, self.max_patch = 300, 20_000, 1_000_000
        self.can_dismiss, self.max_comments, self.rejected_paths = True, 80, set()
        self.push_remote = None
        """A bare repository whose `feature` is the head, for a test that pushes."""
        self.threads, self.reviews, self.comments = [], [], []
        self.requests, self.posted, self._injected_responses = [], [], []
        server = self

        class Handler(BaseHTTPRequestHandler):
            def log_message(self, *_):
                pass

            def do_GET(self):
                request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                response = server._handle_request(
                    self.command, self.path, self.headers, request_body.decode()
                )
                if response is None:
                    return
                data = (
                    response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
                )
                self.send_response(response.status)
                for name, value in {**response.headers, "Content-Length": len(data)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                with suppress(ConnectionError):
                    self.wfile.write(data)

            do_POST = do_GET

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.host = f"127.0.0.1:{self._http.server_port}"
        self.api = f"http://{self.host}{prefix}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._http.shutdown()
        self._http.server_close()

    def inject_responses(self, substring, *responses):
        """Return `responses`, one each, for the next requests whose line or body contains `substring`."""
        self._injected_responses += [(substring, response) for response in responses]

    def make_comment(self, body, author=AUTHOR, state="SUBMITTED"):
        url = f"{URL}#post-{time.monotonic_ns()}"
        return {
            "id": f"NODE_{url.rpartition('-')[2]}",
            "body": body,
            "url": url,
            "author": {"login": author},
            "state": state,
        }

    def open_thread(self, path, line, body, author=REVIEWER, start=None):
        self.threads.append(
            {
                "id": f"PRRT_{len(self.threads) + 1}",
                "path": path,
                "line": line,
                "startLine": start,
                "isResolved": False,
                "isOutdated": False,
                "resolvedBy": None,
                "comments": [self.make_comment(body, author)],
            }
        )
        return self.threads[-1]

    def resolve_thread(self, thread, by):
        thread.update(isResolved=True, resolvedBy={"login": by})

    def _handle_request(self, method, target, headers, request_body):
        line = f"{method} {target} {request_body}"
        self.requests.append((line, headers.get("Authorization")))
        injected = next((injected for injected in self._injected_responses if injected[0] in line), None)
        if injected:
            self._injected_responses.remove(injected)
            if injected[1] is not DROP_RESPONSE:
                return injected[1]
        url = urlsplit(target)
        is_authenticated = headers.get("Authorization") == f"token {TOKEN}"
        if not is_authenticated and (method == "POST" or "Authorization" in headers):
            return make_error_response(401, "Bad credentials")
        if url.path == self.prefix.removesuffix("/v3") + "/graphql":
            response = self._handle_graphql(**json.loads(request_body))
        elif not url.path.startswith(route := f"{self.prefix}/repos/acme/shop/"):
            response = make_error_response(404, "Not Found")
        elif method == "POST" and url.path == f"{route}pulls/7/reviews":
            response = self._create_review(json.loads(request_body))
        elif method == "POST" and url.path == f"{route}pulls/7/comments":
            response = self._create_comment(json.loads(request_body))
        else:
            response = self._handle_get(
                url.path.removeprefix(route), dict(parse_qsl(url.query)), headers["Accept"]
            )
        return None if injected else response

    def _run_git_binary(self, *args):
        return subprocess.run(["git", *args], cwd=self.repo.root, capture_output=True, check=True).stdout

    def _get_diff(self, head, *args):
        return self.repo.git("diff", "-M", f"{self.base}...{head}", *args)

    def _get_pull_request(self):
        if self.push_remote:
            self.head = self.repo.git("-C", str(self.push_remote), "rev-parse", "feature").strip()
        return {
            **{name: getattr(self, name) for name in ("title", "body", "state")},
            "number": 7,
            "user": {"login": self.author},
            "base": {"sha": self.base, "ref": "main"},
            "head": {"sha": self.head, "ref": "feature", "repo": {"full_name": "acme/shop"}},
            "changed_files": self._get_diff(self.head, "--name-only").count("\n"),
        }

    def _iter_changed_files(self, head):
        names = iter(self._get_diff(head, "--name-status", "-z").split("\0")[:-1])
        sections = re.split(r"(?m)^diff --git ", self._get_diff(head))[1:]
        for letter, section in zip(names, sections, strict=True):
            status = {"A": "added", "D": "removed", "R": "renamed"}.get(letter[0], "modified")
            file = {"status": status, **({"previous_filename": next(names)} if status == "renamed" else {})}
            patch = "".join(section.partition("\n@@")[1:]).strip("\n")
            yield (
                file
                | {"filename": next(names)}
                | ({"patch": patch} if 0 < len(patch) <= self.max_patch else {})
            )

    def _handle_get(self, path, query, accept):
        if path == "pulls":
            return Response(200, [self._get_pull_request()] if query["head"] == "acme:feature" else [])
        if path == "pulls/7" and accept.endswith(".diff"):
            diff = self._get_diff(self.head)
            if (
                self._get_pull_request()["changed_files"] > self.max_files
                or diff.count("\n") > self.max_lines
            ):
                return make_error_response(
                    406, "Sorry, the diff exceeded the maximum number of files or lines"
                )
            return Response(200, diff.encode())
        if path == "pulls/7":
            return Response(200, self._get_pull_request())
        if path == "pulls/7/files":
            size, page = min(int(query.get("per_page", 30)), 100), int(query.get("page", 1))
            return Response(
                200, list(self._iter_changed_files(self.head))[:3000][(page - 1) * size : page * size]
            )
        kind, _, rest = path.partition("/")
        if kind == "compare":
            return Response(
                200, {"merge_base_commit": {"sha": self.repo.git("merge-base", *rest.split("...")).strip()}}
            )
        if kind == "contents":
            return Response(200, self._run_git_binary("show", f"{query['ref']}:{unquote(rest)}"))
        if kind == "tarball":
            return Response(
                200, self._run_git_binary("archive", "--format=tar.gz", "--prefix=acme-shop/", rest)
            )
        return make_error_response(404, "Not Found")

    def _is_within_one_hunk(self, comment, patches):
        if comment["path"] in self.rejected_paths:
            return False
        ends = [(comment["side"], comment["line"])]
        if "start_line" in comment:
            if comment["start_line"] >= comment["line"] or "start_side" not in comment:
                return False
            ends.append((comment["start_side"], comment["start_line"]))
        for hunk in re.findall(r"(?m)^@@ -(\d+),?(\d*) \+(\d+),?(\d*)", patches.get(comment["path"], "")):
            old, removed, new, added = (int(number or 1) for number in hunk)
            line_ranges = {"LEFT": range(old, old + removed), "RIGHT": range(new, new + added)}
            if all(line in line_ranges[side] for side, line in ends):
                return True
        return False

    def _create_comment(self, comment):
        assert_matches_github_schema(comment, "Comments")
        patches = {
            file["filename"]: file.get("patch", "") for file in self._iter_changed_files(comment["commit_id"])
        }
        if not self._is_within_one_hunk(comment, patches):
            return make_error_response(422, "Line could not be resolved")
        self.reviews.append(self.make_comment("", REVIEWER, "COMMENTED"))
        self.open_thread(comment["path"], comment["line"], comment["body"], start=comment.get("start_line"))
        return Response(201, {})

    def _dismiss_review(self, review_id):
        [review] = [review for review in self.reviews if review["id"] == review_id]
        if not self.can_dismiss:
            return Response(200, {"errors": [{"type": "FORBIDDEN", "message": "Not authorized to dismiss."}]})
        if review["state"] not in ("APPROVED", "CHANGES_REQUESTED"):
            return Response(200, {"errors": [{"type": "UNPROCESSABLE", "message": "Can not dismiss it."}]})
        review["state"] = "DISMISSED"
        return Response(200, {"data": {"dismissPullRequestReview": {"pullRequestReview": {"id": review_id}}}})

    def _create_review(self, payload):
        assert_matches_github_schema(payload)
        commit, comments = payload.get("commit_id", self.head), payload.get("comments", [])
        if commit not in self.repo.git("rev-list", f"{self.base}..{self.head}").split():
            return make_error_response(422, "The commitOID is not part of the pull request")
        patches = {file["filename"]: file.get("patch", "") for file in self._iter_changed_files(commit)}
        if payload.get("event") == "APPROVE" and self.author == REVIEWER:
            return make_error_response(422, "Can not approve your own pull request")
        if len(comments) > self.max_comments:
            return make_secondary_rate_limit()
        if any(len(item["body"]) > BODY_LIMIT for item in (payload, *comments)):
            return make_error_response(422, "Body is too long (maximum is 65536 characters)")
        if not all(self._is_within_one_hunk(comment, patches) for comment in comments):
            return make_error_response(422, "Line could not be resolved")
        self.posted.append(payload)
        states = {"APPROVE": "APPROVED", "COMMENT": "COMMENTED", "REQUEST_CHANGES": "CHANGES_REQUESTED"}
        state = states.get(payload.get("event"), "PENDING")
        self.reviews.append(self.make_comment(payload["body"], REVIEWER, state))
        for comment in comments:
            self.open_thread(
                comment["path"], comment["line"], comment["body"], start=comment.get("start_line")
            )
        return Response(200, {"html_url": self.reviews[-1]["url"]})

    def _handle_graphql(self, query, variables):
        def paginate(items, cursor=None):
            start = int(cursor or 0)
            nodes = [
                item | {"comments": paginate(item["comments"])}
                if "comments" in item
                else item | {"viewerDidAuthor": item["author"]["login"] == REVIEWER}
                for item in items[start : start + size]
            ]
            page_info = {"hasNextPage": start + size < len(items), "endCursor": str(start + size)}
            return {"nodes": nodes, "pageInfo": page_info}

        thread = next((thread for thread in self.threads if thread["id"] == variables.get("thread")), None)
        if "dismissPullRequestReview" in query:
            return self._dismiss_review(variables["review"])
        if "resolveReviewThread" in query:
            self.resolve_thread(thread, REVIEWER)
            return Response(200, {"data": {"resolveReviewThread": {"thread": {"id": thread["id"]}}}})
        connection, first = re.search(r"(\w+)\(first: (\d+)", query).groups()
        if (size := int(first)) > 100:
            return Response(200, {"errors": [{"type": "EXCESSIVE_PAGINATION", "message": "At most 100."}]})
        if thread:
            return Response(
                200, {"data": {"node": {"comments": paginate(thread["comments"], variables["cursor"])}}}
            )
        items = {"reviewThreads": self.threads, "reviews": self.reviews, "comments": self.comments}[
            connection
        ]
        return Response(
            200, {"data": {"repository": {"pullRequest": {connection: paginate(items, variables["cursor"])}}}}
        )

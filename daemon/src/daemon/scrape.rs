//! Answering Prometheus: one HTTP request to a connection.

use crate::node::{ACCEPT_PAUSE, Node};
use crate::status::metrics;
use std::io;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;

const MOST_SCRAPERS: usize = 16;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const PATIENCE: Duration = Duration::from_secs(5);
/// Each survey interrupts every rank, so scrapers share one for this long.
const FRESH_FOR: Duration = Duration::from_secs(1);

struct Page {
    node: Arc<Node>,
    latest: Mutex<Option<(Instant, String)>>,
}

pub async fn serve(listener: TcpListener, node: Arc<Node>) {
    let page = Arc::new(Page { node, latest: Mutex::default() });
    let mut scrapers = JoinSet::new();
    loop {
        if scrapers.len() == MOST_SCRAPERS {
            scrapers.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                scrapers.spawn(tokio::time::timeout(PATIENCE, page.clone().answer(stream)));
            }
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

impl Page {
    async fn text(&self) -> String {
        let mut latest = self.latest.lock().await;
        if let Some((_, text)) = latest.as_ref().filter(|(made, _)| made.elapsed() < FRESH_FOR) {
            return text.clone();
        }
        let text = metrics::render(&self.node.status(None).await);
        latest.insert((Instant::now(), text)).1.clone()
    }

    async fn answer(self: Arc<Self>, mut stream: TcpStream) -> io::Result<()> {
        let (mut head, mut len) = (vec![0; MAX_REQUEST_BYTES], 0);
        let failure = loop {
            let read = stream.read(&mut head[len..]).await?;
            len += read;
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut request = httparse::Request::new(&mut headers);
            match request.parse(&head[..len]) {
                Ok(httparse::Status::Partial) if read > 0 => {}
                Ok(httparse::Status::Partial) | Err(_) => break Some("400 Bad Request"),
                Ok(_) => {
                    let path = request.path.and_then(|path| path.split('?').next());
                    let is_scrape = (request.method, path) == (Some("GET"), Some("/metrics"));
                    break (!is_scrape).then_some("404 Not Found");
                }
            }
        };
        let (status, kind, body) = match failure {
            None => ("200 OK", metrics::CONTENT_TYPE, self.text().await),
            Some(status) => (status, "text/plain", "only GET /metrics is served here\n".into()),
        };
        let len = body.len();
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {len}\r\nConnection: close\r\n\r\n{body}"
        );
        stream.write_all(response.as_bytes()).await
    }
}
